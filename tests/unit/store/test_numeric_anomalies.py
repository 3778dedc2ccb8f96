"""Each numeric anomaly, and each healthy change that resembles one, on seeded random stores."""

import math
import random
import struct

import pytest

from verify.store.compare import compare_stores
from verify.store.drift import find_repeated_drift
from verify.store.snapshot import Edge, Store

DAY = 86400
NOW = 1.8e9
SEEDS = range(6)


def round_like_printf(number):
    return float(f"{number:g}")


def make_unit_vector(rng, size=32):
    vector = [rng.gauss(0, 1) for _ in range(size)]
    return [round_like_printf(number / math.hypot(*vector)) for number in vector]


def make_store(seed, size=120):
    rng = random.Random(seed)
    nodes = [
        {
            "id": f"n{n}",
            "content": f"Text {n}.",
            "tier": rng.choice(["Working", "Semantic"]),
            "salience": round(rng.uniform(0.05, 0.95), 4),
            "importance": round(rng.uniform(0.05, 0.95), 4),
            "uses": rng.randrange(9),
            "created_at": NOW - (age := rng.choice([0, rng.uniform(0, 900 * DAY)])),
            "last_accessed": NOW - rng.uniform(0, age),
            "embedding": make_unit_vector(rng),
        }
        for n in range(size)
    ]
    edges = [Edge(f"n{n}", f"n{n - 1}", {"weight": round(rng.uniform(0.05, 0.95), 4)}) for n in range(1, size)]
    return Store(nodes, edges)


def map_field(key, change):
    """Return a store transform. `change` takes the value, its node, the node's index, all nodes and a generator."""

    def transform_store(before, rng):
        values = (change(node[key], node, n, before.nodes, rng) for n, node in enumerate(before.nodes))
        values = (round_like_printf(value) if isinstance(value, float) and value < 1e6 else value for value in values)
        return Store([node | {key: value} for node, value in zip(before.nodes, values, strict=True)], before.edges)

    return transform_store


def map_salience(change):
    return map_field("salience", lambda value, *_: change(value))


def map_vectors(change):
    return map_field("embedding", lambda value, *_: change(value))


def map_weights(change):
    def transform_store(before, _):
        return Store(
            before.nodes,
            [Edge(edge.source, edge.target, {"weight": change(edge.fields["weight"])}) for edge in before.edges],
        )

    return transform_store


def decay_by_age(key, half_life, floor=0):
    return map_field(
        "salience", lambda score, node, *_: max(min(floor, score), score * 0.5 ** ((NOW - node[key]) / DAY / half_life))
    )


def swap_two_values(key):
    return map_field(key, lambda value, _, n, nodes, __: nodes[{3: 70, 70: 3}.get(n, n)][key])


def shift_values(key, start=0):
    return map_field(key, lambda value, _, n, nodes, __: nodes[n - 1][key] if n >= start else value)


def round_to_float16(vector):
    return [round_like_printf(struct.unpack("e", struct.pack("e", number))[0]) for number in vector]


def drop_importance_of_newest_idle_node(**extra_fields):
    def transform_store(before, _):
        idle_nodes = (node for node in before.nodes if node["last_accessed"] < NOW - DAY)
        chosen = max(idle_nodes, key=lambda node: node["created_at"])
        return Store(
            [n | {"importance": 0.001} | extra_fields if n is chosen else n for n in before.nodes], before.edges
        )

    return transform_store


ANOMALIES = {
    "all zeroed": (map_salience(int), "salience was zeroed"),
    "one zeroed": (map_field("importance", lambda value, _, n, *__: value * (n != 7)), "importance was zeroed"),
    "low values zeroed": (map_salience(lambda score: score * (score > 0.15)), "salience was zeroed"),
    "negated": (map_salience(lambda score: -score), "salience was zeroed"),
    "not a number": (map_salience(lambda score: math.nan), "salience changed"),
    "counts reset": (map_field("uses", lambda *_: 0), "uses was zeroed"),
    "times reset": (map_field("last_accessed", lambda *_: 0), "last_accessed changed"),
    "reset to the default": (map_salience(lambda score: 0.5), "salience collapsed to one value"),
    "all at the ceiling": (map_salience(lambda score: 1), "salience collapsed to one value"),
    "all at a floor": (map_salience(lambda score: 0.05), "salience collapsed to one value"),
    "capped": (map_salience(lambda score: min(score, 0.7)), "salience collapsed to one value"),
    "one tier reset": (
        map_field("salience", lambda score, node, *_: 0.5 if node["tier"] == "Working" else score),
        "salience collapsed to one value",
    ),
    "inverted": (map_salience(lambda score: 1.00005 - score), "salience lost its order"),
    "random": (map_field("salience", lambda *args: args[-1].uniform(0.2, 1)), "salience lost its order"),
    "another field's": (map_field("salience", lambda _, node, *__: node["importance"]), "salience lost its order"),
    "rounded": (map_salience(lambda score: round(score, 2)), "salience lost precision"),
    "truncated": (map_salience(lambda score: int(score * 1000) / 1000), "salience lost precision"),
    "one old node's, alone": (drop_importance_of_newest_idle_node(), "importance dropped faster than decay"),
    "scaled down": (map_salience(lambda score: score / 100), "salience dropped faster than decay"),
    "shifted": (shift_values("salience"), "salience has another node's value"),
    "the last few shifted": (shift_values("salience", 112), "salience has another node's value"),
    "two swapped": (swap_two_values("salience"), "salience has another node's value"),
    "weights zeroed": (map_weights(int), "weight was zeroed"),
    "weights reset": (map_weights(lambda weight: 1.0), "weight collapsed to one value"),
    "weights rounded": (map_weights(lambda weight: round(weight, 1) or 0.1), "weight lost precision"),
    "weights inverted": (map_weights(lambda weight: 1.00005 - weight), "weight lost its order"),
    "vectors zeroed": (map_vectors(lambda vector: [0] * len(vector)), "embedding was zeroed"),
    "vectors emptied": (map_vectors(lambda vector: []), "embedding changed"),
    "vectors truncated": (map_vectors(lambda vector: vector[:16]), "embedding was truncated"),
    "vectors padded": (map_vectors(lambda vector: vector[:8] + [0] * 24), "embedding was truncated"),
    "vectors rounded": (
        map_vectors(lambda vector: [round(component, 2) for component in vector]),
        "embedding lost precision",
    ),
    "vectors identical": (
        map_vectors(lambda vector: make_unit_vector(random.Random(99))),
        "embedding collapsed to one value",
    ),
    "vectors flat": (map_vectors(lambda vector: [vector[0]] * len(vector)), "embedding collapsed to one value"),
    "signs dropped": (map_vectors(lambda vector: list(map(abs, vector))), "embedding was corrupted"),
    "components shifted by one": (map_vectors(lambda vector: [*vector[1:], 0]), "embedding was corrupted"),
    "vectors shifted": (shift_values("embedding"), "embedding has another node's value"),
    "two vectors swapped": (swap_two_values("embedding"), "embedding has another node's value"),
}
HEALTHY_CHANGES = {
    "gentle decay": map_salience(lambda score: score * 0.999),
    "linear decay": map_salience(lambda score: max(score - 0.01, 0.05)),
    "deferred decay since creation": decay_by_age("created_at", 90),
    "deferred decay down to a floor": decay_by_age("created_at", 30, floor=0.05),
    "deferred decay since the last use": decay_by_age("last_accessed", 30),
    "deferred decay of a node that was just used": drop_importance_of_newest_idle_node(last_accessed=NOW),
    "decay once past an age": map_field(
        "salience", lambda score, n, *_: score / 50 if n["created_at"] < NOW - 700 * DAY else score
    ),
    "decay by tier": map_field(
        "salience", lambda score, node, *_: score * (0.5 if node["tier"] == "Working" else 0.99)
    ),
    "all strengthened": map_salience(lambda score: min(1, score + 0.1)),
    "some strengthened": map_field(
        "salience", lambda score, *args: min(1, score + 0.01 * args[-1].choice([0] * 9 + [1, 2, 30]))
    ),
    "a few up to the ceiling": map_field("salience", lambda score, _, n, *__: 1 if n < 20 else score),
    "decay and strengthening": map_field(
        "salience", lambda score, *args: score + (1 - score) * 0.3 if args[-1].random() < 0.2 else score * 0.97
    ),
    "uses counted": map_field("uses", lambda uses, *args: uses + args[-1].randrange(40)),
    "all used just now": map_field("last_accessed", lambda *_: NOW),
    "weights decay": map_weights(lambda weight: round_like_printf(weight * 0.99)),
    "another model": map_field("embedding", lambda *args: make_unit_vector(args[-1])),
    "a smaller model": map_field("embedding", lambda *args: make_unit_vector(args[-1], 16)),
    "vectors normalised": map_vectors(lambda vector: [round_like_printf(component * 1.7) for component in vector]),
}


def collect_details(changes):
    return {str(field) for change in changes for field in change.fields}


@pytest.mark.parametrize("name", ANOMALIES)
def test_compare_stores_describes_each_numeric_anomaly(name):
    change, detail = ANOMALIES[name]
    for seed in SEEDS:
        before = make_store(seed)
        after = change(before, random.Random(-seed - 1))
        assert detail in collect_details(compare_stores(before, after)), seed
        assert compare_stores(before, after, volatile_fields=[detail.split()[0][:-1] + "*"]) == []


@pytest.mark.parametrize("name", HEALTHY_CHANGES)
def test_compare_stores_accepts_healthy_change_unless_exact(name):
    for seed in SEEDS:
        for size in (12, 120):
            before = make_store(seed, size)
            after = HEALTHY_CHANGES[name](before, random.Random(-seed - 1))
            assert collect_details(compare_stores(before, after)) == set(), (seed, size)
        assert compare_stores(before, after, exact=True)


def test_compare_stores_accepts_printf_and_float32_rounding_when_exact():
    def round_through_float32(number):
        return round_like_printf(struct.unpack("f", struct.pack("f", number))[0])

    rng = random.Random(1)
    node = {
        "id": "a",
        "salience": rng.random(),
        "last_accessed": 1781234567890,
        "emb": [rng.random() for _ in range(99)],
    }
    saved = node | {key: round_through_float32(node[key]) for key in ("salience", "last_accessed")}
    saved["emb"] = list(map(round_through_float32, node["emb"]))
    assert compare_stores(Store([node]), Store([saved]), exact=True) == []
    quantized = Store([node | {"emb": round_to_float16(node["emb"])}])
    assert collect_details(compare_stores(Store([node]), quantized, exact=True)) == {"emb lost precision"}


@pytest.mark.parametrize(
    ("change", "days"),
    [(lambda score: score / 100, 1), (lambda score: max(score / 100, 0.05), 1), (lambda score: 0, 3650)],
)
def test_compare_stores_accepts_decay_that_elapsed_time_explains(change, days):
    before = make_store(1)
    after = map_salience(change)(before, None)
    assert compare_stores(before, after)
    assert compare_stores(before, after, elapsed_seconds=days * DAY) == []
    assert compare_stores(before, map_salience(lambda score: 0.5)(before, None), elapsed_seconds=days * DAY)


def test_compare_stores_accepts_embedder_with_few_similar_vectors():
    similar_vectors = [[1, n / 100, *[0.25] * 14] for n in range(8)]

    def make_embedded_store(shift):
        return Store([{"id": str(n), "content": str(n), "emb": similar_vectors[(n + shift) % 8]} for n in range(8)])

    assert compare_stores(make_embedded_store(0), make_embedded_store(3)) == []


def test_compare_stores_accepts_decay_onto_values_of_other_nodes():
    def make_decayed_store(steps):
        return Store([{"id": str(n), "salience": round_like_printf(0.8 * 0.99 ** (n + steps))} for n in range(60)])

    assert compare_stores(make_decayed_store(0), make_decayed_store(10)) == []


@pytest.mark.parametrize(
    ("simulate_boot", "expected_details"),
    [
        (map_salience(lambda score: score * 0.99), {"salience falls with each boot"}),
        (map_salience(lambda score: score + (1 - score) / 4), {"salience rises with each boot"}),
        (map_weights(lambda weight: weight * 0.9), {"weight falls with each boot"}),
        (map_vectors(lambda vector: [component / 2 for component in vector]), {"embedding changes with each boot"}),
        (map_salience(lambda score: score * 0.9995), set()),
        (map_field("salience", lambda score, _, n, *__: score + 0.02 * (n < 30)), set()),
        (map_field("embedding", lambda _, __, n, *___: make_unit_vector(random.Random(n))), set()),
        (map_field("uses", lambda uses, *_: uses + 1), set()),
    ],
)
def test_find_repeated_drift_reports_only_changes_repeated_by_each_boot(simulate_boot, expected_details):
    first = make_store(2)
    second = simulate_boot(first, None)
    assert collect_details(find_repeated_drift(first, second, simulate_boot(second, None))) == expected_details
    assert find_repeated_drift(first, second, second) == []
