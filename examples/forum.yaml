data:
  dataset: examples/forum
  tables:
    nodes: posts.csv
    edges: links.txt
    edge_header: [source, target]
    id_column: post
    label_column: topic
    token_columns: [tags]
    text_columns: [title]
    date_columns: [written]
