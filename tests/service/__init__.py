"""The daemon as a service, its command line and its page."""
