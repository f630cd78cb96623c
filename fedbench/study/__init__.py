"""Many runs as one: a study's file, its plan, running it, and tuning its methods."""
