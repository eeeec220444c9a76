"""What a release's user docs showed stays as it was. docs/compatibility.md has the promises."""

import interfaces
import opkiln
import pytest
from header_scan import declarations

RECORD = "python tests/compatibility/interfaces.py"


@pytest.mark.parametrize("kind", interfaces.KINDS)
def test_what_was_promised_is_still_there(kind):
    present = set(interfaces.KINDS[kind]())
    promised = interfaces.promised(kind, present)
    assert interfaces.recorded(kind), f"no {kind} are recorded: run `{RECORD}`"
    cure = "Raise OPKILN_CXX_ in cmake/exports.map" if kind == "layouts" else "Add beside them"
    gone = sorted(promised - present)
    assert not gone, "\n".join([f"Removed or changed. {cure} instead:", *gone])


def test_a_release_records_what_it_adds():
    assert interfaces.recorded("release") == {opkiln.__version__}, f"run `{RECORD}`"


def test_only_what_the_user_docs_show_is_promised():
    facts = {"Plan.workspace_size", "Plan.unheard_of", "unheard_of(x) #0"}
    assert interfaces.shown("python", facts) == {"Plan.workspace_size"}


def test_no_op_takes_a_name_that_is_left_to_users():
    assert [op for op in interfaces.OPS if op.startswith(("my_", "user_"))] == []


def test_the_scan_finds_each_kind_of_declaration():
    header = """
        namespace opkiln {
        enum class Side : char { left, right };  // {
        class OPKILN_API Box : public Base {
         public:
          explicit Box(int n = {}) : n_(n) { if (n) { grow(); } }
          [[nodiscard]] int size() const noexcept { return n_; }
          Set kinds{1, 2};
         private:
          int n_;
        };
        }
    """
    assert list(declarations(header)) == [
        ("", "enum class Side : char", False),
        ("Side", "left = 0", False),
        ("Side", "right = 1", False),
        ("", "class Box : public Base", False),
        ("Box", "explicit Box(int n = {})", False),
        ("Box", "int size() const noexcept", False),
        ("Box", "Set kinds {1, 2}", False),
        ("Box", "int n_", True),
    ]
