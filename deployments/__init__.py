"""The Ray Serve application. A Serve config names `deployments.app:build_app`."""
