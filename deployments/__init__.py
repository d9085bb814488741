"""The Ray Serve application and the command line. Only `deployments.app` is public."""
