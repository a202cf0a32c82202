"""From a draft to the tokens that the target accepts. Imports neither Ray nor vLLM."""
