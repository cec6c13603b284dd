"""What the guides tell users to run, as `python -m tokenmill.scripts.NAME`.

benchmarks/, experiments/ and checks/ are for a checkout, and do not ship.
"""
