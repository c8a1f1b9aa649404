"""Each producer's rules, stated once for its layout and its writer."""
