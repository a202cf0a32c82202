"""What every deployment needs from Ray: resources, scaling, transport and process set-up."""
