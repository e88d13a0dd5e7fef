"""Drop-ins for other projects. Import the one you need; this package imports none of them."""
