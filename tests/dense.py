"""MAGNA's equations with dense matrices and loops, sharing no code with the package."""

import torch
import torch.nn.functional as F


def attention_matrix(score, edge_index, num_nodes, top_k=None, keep=None):
    """[H, N, N] from the scores [E, H] of the edges. Duplicate edges add up."""
    source, target = edge_index.tolist()
    heads = score.size(1)
    matrix = torch.zeros(heads, num_nodes, num_nodes, dtype=score.dtype) + 0 * score.sum()
    for head in range(heads):
        values = score[:, head].tolist()
        for node in set(target):
            edges = [e for e, t in enumerate(target) if t == node and (keep is None or keep[e, head])]
            edges = sorted(edges, key=lambda e: -values[e])[:top_k]
            sources = torch.tensor([source[e] for e in edges], dtype=torch.long)
            matrix[head, node] += score[edges, head].softmax(0) @ F.one_hot(sources, num_nodes).to(score.dtype)
    return matrix


def diffuse(matrix, value, hops, alpha):
    state = value
    for _ in range(hops):
        state = (1 - alpha) * torch.einsum("hij,jhc->ihc", matrix, state) + alpha * value
    return state


def attention_diffusion(
    value, src, dst, edge_index, hops=6, alpha=0.15, negative_slope=0.2, edge_score=0, top_k=None, keep=None
):
    score = F.leaky_relu(src[edge_index[0]] + dst[edge_index[1]] + edge_score, negative_slope)
    return diffuse(attention_matrix(score, edge_index, len(value), top_k, keep), value, hops, alpha)


def degrees(edge_index, num_nodes):
    return 1 + edge_index[1, edge_index[0] != edge_index[1]].bincount(minlength=num_nodes)


def conv(layer, h, edge_index, edge_type, shallow=False):
    """The score as the paper writes it: one vector against the concatenated projections of an edge."""
    n, root = len(h), 1
    if layer.degree_normalization:
        root = degrees(edge_index, n).to(h.dtype).sqrt().view(n, 1, 1)
    if layer.add_self_loops:
        proper = edge_index[0] != edge_index[1]
        edge_index = torch.cat([edge_index[:, proper], torch.arange(n).expand(2, n)], dim=1)
        if edge_type is not None:
            edge_type = torch.cat([edge_type[proper], torch.full((n,), layer.num_relations)])

    def project(linear):
        linear = linear or layer.lin_value
        return (h if shallow and linear is layer.lin_value else h @ linear.weight.T).view(n, layer.heads, -1)

    parts = [project(layer.lin_dst)[edge_index[1]], project(layer.lin_src)[edge_index[0]]]
    vector = [layer.att_dst, layer.att_src]
    if edge_type is not None:
        parts.append(layer.relation[edge_type])
        vector.append(layer.att_relation)
    score = F.leaky_relu((torch.cat(parts, -1).tanh() * torch.cat(vector, -1)).sum(-1), layer.negative_slope)
    score = layer.attention_scale * score
    matrix = attention_matrix(score, edge_index, n, layer.top_k)
    return (root * diffuse(matrix, project(layer.lin_value) / root, layer.hops, layer.alpha)).reshape(n, -1)


def magna(
    model, x, edge_index, edge_type=None, layer_norm=True, feed_forward=True, shallow=False, scale_residuals=False
):
    def norm(layer, x):
        return F.layer_norm(x, x.shape[1:], layer.weight, layer.bias) if layer_norm else x

    x = model.encoder[1](x)
    for depth, block in enumerate(model.blocks, 1):
        scale = 1 / depth**2 if shallow or scale_residuals else 1
        if shallow:
            x = (1 - scale) * x + scale * F.elu(conv(block.conv, x, edge_index, edge_type, shallow))
            continue
        u = x + scale * block.lin_out(conv(block.conv, norm(block.norm, x), edge_index, edge_type))
        if feed_forward:
            second_norm, first, _, second = block.feed_forward
            x = u + scale * second(first(norm(second_norm, u)).relu())
        else:
            x = F.elu(u)
    return model.classifier(x)
