"""What both services need to face a network: the server, keys and tenants, call accounting and logs."""
