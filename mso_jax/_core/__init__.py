"""What every layer uses: tree maths, argument checks, users' functions and small linear algebra."""
