"""Calling servers over HTTP."""
