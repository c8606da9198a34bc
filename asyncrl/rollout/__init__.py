"""The service that turns leases into scored groups. It owns no state, and may appear or vanish at any moment."""
