"""The LightningModule under its name for one class a node. Pickled models name this file."""

from magna_scale.training.node_model import NodeModel


class NodeClassifier(NodeModel):
    """Trains a network to classify nodes, with cross-entropy on each batch's targets. The arguments are NodeModel's."""
