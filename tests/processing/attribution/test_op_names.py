"""From an op's name to its row and phase."""

import pytest
from hypothesis import given, strategies as st

from nnxprof.processing.attribution.scopes import ScopeResolver, unknown_name_notices
from nnxprof.processing.base.paths import path_part
from nnxprof.processing.format.record import ModuleRecord
from nnxprof.processing.format.scope_syntax import module_scope, root_scope, variants_in


def places(op_name, modules=None):
    return [f"{owner.path} {owner.phase}" for owner in ScopeResolver(modules).owners(op_name)]


@pytest.mark.parametrize(
    ("op_name", "expected"),
    [
        ("jit(f)/jvp([GPT])/blocks.1[Block]/fc[Linear]/dot_general", "GPT/blocks.1/fc forward"),
        ("jit(f)/[GPT]/embed[Embed.attend]/dot_general", "GPT/embed forward"),
        ("jit(f)/^teacher[GPT~3.encode]/fc[Linear]/add", "teacher/fc forward"),
        ("jit(f)/transpose(jvp(GPT))/block2/down/transpose", "GPT/block2/down backward"),
        ("jit(f)/GPT/transpose", "GPT forward"),
        ("jit(f)/jvp(R)/while/body/closed_call/A/dot_general", "R/A forward"),
        ("jit(f)/R/cond/branch_1_fun/A/add", "R/A forward"),
        ("jit(f)/R/cond/body/add", "R/cond/body forward"),
        ("jit(f)/R/vmap(A)/B/jit(relu)/max", "R/A/B forward"),
        ("jit(f)/R/jvp(bsd,de->bse)/dot_general", "R forward"),
        ("jit(f)/transpose(jvp(jvp()))/checkpoint/A/mul", "A backward"),
        (
            "jit(f)/transpose(jvp([S]))/a[B]/jvp([S])/a[B]/checkpoint/rematted_computation/fc[L]/mul",
            "S/a/fc recompute",
        ),
        ("jit(f)/[Net]/head[Head]/[Net]/embed[Embed.attend]/dot_general", "Net/embed forward"),
        ("jit(f)/Net/Net.encode/fc/dot_general", "Net/fc forward"),
        ("jit(f)/jit(main)/Net/conv[window_strides=(1, 1) lhs=a/b]", "Net forward"),
        ("jit(f)/[nnxprof.optimizer]/sqrt", "[optimizer] optimizer"),
        ("jit(f)/S/jit(solve)/while/jit(f)/S/jit(solve)", "S forward"),
        ("jit(f)/S/jit(_threefry_split)/train_step/while/body/xor", "S forward"),
        ("jit(f)/jvp([M])/while/body/a[B]/b[C]/a[B]/b[C]/jit(relu)/max", "M/a/b forward"),
        ("jit(f)/jvp(M)/while/body/r/while/body/a/a/a/jit(relu)/max", "M/r/a forward"),
        ("jit(f)/jvp(M)/while/body/r/jit(g)/a/b/a/b/jit(relu)/max", "M/r/a/b forward"),
        ("jit(f)/jvp(M)/while/body/r/mlp/mlp/jit(silu)/mul", "M/r/mlp/mlp forward"),
        ("jit(f)/jvp(M)/while/body/mlp/mlp/jit(silu)/mul", "M/mlp/mlp forward"),
        ("jit(f)/jvp(M)/while/body/mlp/mlp/mlp/mlp/jit(relu)/max", "M/mlp/mlp forward"),
        ("jit(f)/layer[0]/add", "layer[0] forward"),
        ("jit(f)/expert[a]/add", "expert[a] forward"),
        ("jit(f)/jvp()/reduce_sum", "[outside modules] forward"),
        ("jit(f)/add", "[outside modules] other"),
    ],
)
def test_the_place_of_a_name(op_name, expected):
    assert places(op_name) == [expected]


@pytest.mark.parametrize("op_name", ["", "o.states[0][64]", "jit(f)/attn[Attention]/sin"])
def test_a_name_that_tells_nothing_has_no_place(op_name):
    assert places(op_name) == []


def test_a_linen_child_without_its_parent_has_no_place():
    modules = dict.fromkeys(["Net", "Net/stack"], ModuleRecord())

    assert places("jit(f)/stack/sin", modules) == []


def test_merged_ops_have_each_of_their_places():
    assert places("jit(f)/Net/a/add;jit(f)/Net/b/add") == ["Net/a forward", "Net/b forward"]
    assert places("jit(f)/Net/a/add;b/add") == ["Net/a forward", "Net/b forward"]


def test_a_row_has_the_notes_of_the_variant_that_ran_and_no_count_if_two_disagree():
    resolver = ScopeResolver(
        {"Net": ModuleRecord(params=1, calls=1), "Net~2": ModuleRecord(params=2, calls=1)}
    )

    second, first = resolver.names("jit(f)/[Net~2]/add"), resolver.names("jit(g)/[Net]/add")

    assert resolver.rows(second)["Net"].params == 2
    assert resolver.rows(second + first)["Net"].params is None


def test_only_rows_without_their_proper_name_get_a_warning():
    assert unknown_name_notices(["Net", "Net/blocks.0", "Net/a*b", "[outside modules]"]) == []
    assert [notice.code for notice in unknown_name_notices(["Net (2)", "Net/blocks.*"])] == [
        "ambiguous-module",
        "unnamed-instances",
    ]


names = st.text(min_size=1)


@given(names, names, names, names, st.integers(1, 999))
def test_any_name_survives_the_trip_through_a_scope(root, key, class_name, method, variant):
    scopes = root_scope(root, class_name, method, variant), module_scope((key,), class_name, method)
    op_name = "jit(f)/transpose(jvp({}))/{}/add".format(*scopes)
    resolver = ScopeResolver()

    (owner,) = resolver.owners(op_name)

    assert owner.path == f"{path_part(root)}/{path_part(key)}"
    assert resolver.rows(resolver.names(op_name))[owner.path].class_name == class_name
    assert variant in variants_in(op_name.encode())
    assert not set(op_name) & set("@:;#")


@given(st.lists(st.sampled_from([*"/;()[].^~%a1", "jvp(", "transpose(", "[A]", "b[B]", "while"])))
def test_any_text_gives_rows_whose_parents_are_rows(pieces):
    resolver = ScopeResolver()

    rows = resolver.rows(resolver.names("".join(pieces)))

    assert all("/" not in path or path.rpartition("/")[0] in rows for path in rows)
