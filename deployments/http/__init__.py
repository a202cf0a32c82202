"""The routes in front of a router, and who may call them."""
