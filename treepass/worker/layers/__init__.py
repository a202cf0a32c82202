"""How tree rows pass through each kind of layer in which tokens meet."""
