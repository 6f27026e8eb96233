"""Files as they are published, and all of their problems at once."""

import gzip
from pathlib import Path

import numpy as np
import pytest
from commands import run
from table_files import EDGES, NODES, read, write

from magna_scale import InputError, Tables
from magna_scale.readers.tables.layout import Layout

LABELS = "id,label\n1,a\n2,b\n3,New York\n"


def test_named_files_and_patterns_give_the_same_store(capsys):
    header, *rows = EDGES.splitlines(keepends=True)
    Path("named/links").mkdir(parents=True)
    Path("named/people [2024].csv").write_text(NODES)
    for number, row in enumerate(rows):
        Path(f"named/links/day-{number}.csv").write_text(header + row)
    Path("named/notes.md").write_text("x")
    keys = {"nodes": "people [2024].csv", "edges": ["links/day-[01].csv", "**/day-[123].csv"]}
    assert read("named", **keys).fingerprint == read(write()).fingerprint
    run("prepare --data.dataset named --data.tables.nodes people* --data.tables.edges links")
    assert "Files in the folder that are not used: notes.md\n" in capsys.readouterr().out
    holds = Layout(Path("named"), Tables(**keys)).holds
    assert [holds(Path("named", name)) for name in ("people [2024].csv", "day-3.csv", "out.csv")] == [True, True, False]
    for pattern, message in [
        ("edges*", "nothing of that name. It holds links, notes.md"),
        ("../graph/edges.csv", "within"),
    ]:
        with pytest.raises(InputError, match=message):
            read("named", nodes=keys["nodes"], edges=pattern)


@pytest.mark.parametrize(
    "edges",
    [
        "# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n",
        "1 2\n2 3",
        "  1   2 \r\n\r\n# later\r\n2\t3\r\n",
        "% sym unweighted\n1\t2\t\n2\t3\t\n",
        "#from to\n1 2\n2 3\n",
        "# a comment\n" * 60 + "1,2\n2,3\n",
        "Source Target\n1 2\n2 3\n",
    ],
)
def test_edge_lists_without_a_header(edges):
    folder = write(
        "snap", nodes_txt="# id label\n1\ta\n2\tb\n3\tNew York\n", edges_txt_gz=gzip.compress(edges.encode())
    )
    keys = {"nodes": "nodes.txt", "edges": "*.gz", "node_header": ["id", "label"], "edge_header": ["source", "target"]}
    store, clean = read(folder, **keys), read(write(nodes=LABELS, edges="source,target\n1,2\n2,3\n"))
    assert (store.fingerprint, store.classes) == (clean.fingerprint, ["New York", "a", "b"])


def test_a_file_with_tabs_keeps_its_commas_spaces_and_quoted_lines():
    keys = {"node_header": ["id", "x", "label"], "category_columns": ["x"]}
    rows = '1\tHi, you, all\ta\n2\t"Title\n# no comment"\tb\n'
    store = read(write(nodes_tsv=rows, edges="source,target\n1,2\n"), **keys)
    assert store.schema["features"][0]["categories"] == ["Hi, you, all", "Title\n# no comment"]
    with pytest.raises(InputError, match="Expected Number of Columns: 3"):
        read(write(nodes_tsv=rows + "3\tNew York\n", edges="source,target\n1,2\n"), **keys)


def test_rows_of_features_follow_the_parts_as_they_are_listed():
    folder = write(
        "parts", edges="source,target\n1,2\n", nodes_train_csv="id,label\n1,a\n", nodes_test_csv="id,label\n2,b\n"
    )
    for name, rows in [("x", [[1], [2]]), ("x_train", [[1]]), ("x_test", [[2]])]:
        np.save(f"parts/{name}.npy", rows)
    nodes = ["nodes.train.csv", Path("nodes.test.csv")]
    store = read(folder, nodes=nodes, features="x.npy")
    assert (store.ids().tolist(), store.features.tolist()) == ([1, 2], [[1], [2]])
    with pytest.raises(InputError, match="do not tell the order of the rows"):
        read(folder, nodes=nodes, features="x_*.npy")


def test_hashtags_are_no_comments():
    write(nodes="id,label\n#a,x\n#b,y\nc,x\n", edges_txt="# tags\n#a #b\nc #a\n")
    assert len(read(edges="edges.txt", edge_header=["source", "target"]).col) == 4
    with pytest.raises(InputError, match="names '#REF!'"):
        read(write(nodes=LABELS, edges_txt="#REF! 1\n1 2\n"), edges="edges.txt", edge_header=["source", "target"])


def test_a_row_with_more_cells_than_names_is_refused():
    for edges, message in [("1 2 0.5\n", "has 3 cells"), ("1 2\n2 3 0.5\n", "Expected Number of Columns: 2")]:
        with pytest.raises(InputError, match=message):
            read(write(nodes=LABELS, edges_txt=edges), edges="edges.txt", edge_header=["source", "target"])


def printed_config(capsys, flags):
    run(f"prepare {flags}", status=2)
    problems, _, config = capsys.readouterr().err.partition("as --config:\n\n")
    Path("printed.yaml").write_text(config)
    return problems, config


def write_shop(links="u1 u2\nu2 u3\nu3 gone\n"):
    rows = [
        f"u{n},{n % 3 or ''},{'rg'[n % 5 % 2]},word{n} and more,{n % 28 + 1:02}.01.2020,"
        f"t{n % 9};t{n % 4},{'ab'[n % 2]}\n"
        for n in [*range(40), 0]
    ]
    Path("shop").mkdir()
    Path("shop/users.csv").write_text("user,size,colour,bio,joined,tags,class\n" + "".join(rows))
    Path("shop/links.txt").write_text(f"# from to\n{links}")
    Path("shop/words.json").write_text('{"u1": [3], "u2": [3], "u3": [3], "u4": [3]}')


def test_prepare_lists_every_problem_and_a_config_that_is_accepted(capsys):
    write_shop()
    problems, _ = printed_config(capsys, "--data.dataset shop --data.tables.label_column class")
    assert "repeats an id" in problems
    assert "'gone'" in problems
    run("prepare --config printed.yaml")
    printed = capsys.readouterr().out
    for words in ["40 nodes", "4 directed edges", "colour: category", "bio: text", "joined: date", "tags: tokens"]:
        assert words in printed
    assert "size: number, with gaps" in printed
    assert "words.json: tokens, 1 values" in printed


@pytest.mark.parametrize(
    ("flags", "problem"), [("", "no column 'label'"), ("--data.tables.label_column class", "names 'gone'")]
)
def test_prepare_guesses_no_label_and_drops_no_majority_of_the_rows(flags, problem, capsys):
    write_shop("u1 u2\nu2 gone\nu3 gone\n")
    problems, config = printed_config(capsys, f"--data.dataset shop {flags}")
    assert problem in problems
    assert bool(config) == bool(flags)
    assert "unknown_nodes" not in config
