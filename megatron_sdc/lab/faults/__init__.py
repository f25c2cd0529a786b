"""The fault injector. It shares nothing with the checks, and they do not know that it exists."""
