"""The routes: a package for each dialect that generates, and a module for each other group."""
