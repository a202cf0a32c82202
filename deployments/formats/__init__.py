"""Other services' decision formats, as adapters to ours."""
