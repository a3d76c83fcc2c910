"""The libraries whose modules get names. Each implements `Framework`."""
