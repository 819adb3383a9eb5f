"""Finding all the minima or equilibria in a domain, and comparing sets of solutions."""
