"""Every CPU-only trick and tuned number. The plain path without them is the reference."""
