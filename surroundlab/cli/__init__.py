"""The command line. Commands import heavy libraries only when run, so that ``--help`` is fast."""
