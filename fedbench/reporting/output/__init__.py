"""How a report is written out: as text, HTML or CSV, and into its folder."""
