"""Local methods: lane programs that take one start to one solution."""
