"""What is known of the sizes that a graph's symbols will have, and what the graph demands of them."""
