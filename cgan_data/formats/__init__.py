"""One module per dataset format, with its reader and its writer."""
