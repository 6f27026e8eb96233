data:
  dataset: examples/market
  tables:
    label_type: user
    node_types:
      user: {}
      product: {}
      brand: {}
    edge_types:
      bought: {source_type: user, target_type: product}
      makes: {source_type: brand, target_type: product, edges: brands.txt, edge_header: [source, target]}
