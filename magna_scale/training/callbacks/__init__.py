"""The callbacks that fit adds, and what it must know of Lightning's own."""
