"""The Ray Serve application and the command line. Only `app` and `scaling.by_load` are public."""
