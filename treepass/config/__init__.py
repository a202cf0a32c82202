"""From a user's engine arguments to vLLM's config. Importing this file imports no vLLM."""
