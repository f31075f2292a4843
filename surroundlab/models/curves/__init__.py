"""What an equation needs to be fitted: its declaration, readouts and size measures."""
