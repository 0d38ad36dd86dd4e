"""End-to-end tests of the protocols, against models that recite a script."""
