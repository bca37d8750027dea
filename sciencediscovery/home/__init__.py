"""The home page, which draws on several apps."""
