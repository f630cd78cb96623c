"""The server loop, the three transports and the Flower apps."""
