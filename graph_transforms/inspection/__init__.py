"""Read-only descriptions of graphs: a summary, a comparison and a drawing."""
