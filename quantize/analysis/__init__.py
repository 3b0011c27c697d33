"""Facts about a graph and its values on the samples. An analysis changes nothing."""
