"""Generated histories of a simulated soul, against two properties of the checker.

1. A correct soul passes, whatever it does and wherever it is killed.
2. A history with a loss blocks, and still blocks with a further loss or an unrelated `[[accept]]`.

The machine records operations. Each property replays them, the second with losses inserted.
"""

from itertools import count

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from support.history_builder import (
    PASS_OUTCOME,
    HistoryBuilder,
    check_histories,
    get_outcome,
    make_initial_state,
    make_node,
)
from verify.contract.model import ForgetRule, Step

COUNTER_LABEL = "soul:boot_count"
VICTIM_IDS = ("victim-1", "victim-2")  # no correct operation touches these
CONTRACT = '[[forget]]\nlabel = "event"\nkeep = 2\n'
UNRELATED_ACCEPTS = "".join(
    f'[[accept]]\ncode = "{code}"\nfunction = "unrelated"\nreason = "known"\nexpires = 2099-01-01\n'
    for code in ("forget.unexpected", "store.changed", "store.node_lost", "store.torn_save", "store.write_lost")
)


class SimulatedSoul:
    """A soul whose operations are correct, except for those named `lose_*`."""

    def __init__(self, purpose):
        nodes = [make_node(node_id) for node_id in (*VICTIM_IDS, "given-1", "given-2")]
        initial_state = make_initial_state([*nodes, make_node("counter", label=COUNTER_LABEL)], [])
        self.builder = HistoryBuilder(purpose, initial_state)
        self._numbers = count()
        self._victim_ids = iter(VICTIM_IDS)
        self._start_boot()

    def create_note(self):
        node_id = self._make_id("note")
        self.builder.send_request("POST /notes", lambda builder: builder.create_node(node_id).save_store())

    def fail_to_create_note(self):
        """The note stays in memory, and a later save may or may not keep it."""
        node_id = self._make_id("note")
        self.builder.send_request("POST /notes", lambda builder: builder.create_node(node_id), status=500)

    def edit_note(self, index):
        content = self._make_id("An edited text")
        self._send_for_note(index, lambda builder, node_id: builder.update_node(node_id, content=content).save_store())

    def delete_note(self, index):
        self._send_for_note(index, lambda builder, node_id: builder.forget_node(node_id, by="delete").save_store())

    def run_heartbeat(self, saves):
        self.builder.advance_clock(60).create_node(self._make_id("event"), by="heartbeat", label="event")
        for node_id in self._list_ids("event")[:-2]:
            self.builder.forget_node(node_id, by="prune")
        if saves:
            self.builder.save_store()
        self.builder.record_dump()

    def restart(self, is_killed):
        if is_killed:
            self.builder.record_dump().stop_boot(injected_fault_names="kill", has_exited_early=True, exit_status=-9)
        else:
            self.builder.stop_boot()
        self._start_boot()

    def lose_by_forget_call(self):
        self.builder.forget_node(next(self._victim_ids), by="compact").record_dump()

    def lose_silently(self):
        self.builder.drop_nodes(next(self._victim_ids)).save_store().record_dump()

    def lose_content(self):
        self.builder.update_node(next(self._victim_ids), content="Overwritten.").record_dump()

    def lose_acknowledged_write(self):
        node_id = self._make_id("note")
        self.builder.send_request("POST /notes", lambda builder: builder.create_node(node_id))
        self.restart(is_killed=False)

    def lose_acknowledged_edit(self):
        node_id = next(self._victim_ids)
        step = Step("POST /notes/edit", forget=(ForgetRule(ids=(node_id,)),))
        self.builder.send_request(step, lambda builder: builder.update_node(node_id, content="Never saved."))
        self.restart(is_killed=False)

    def lose_acknowledged_deletion(self):
        node_id = next(self._victim_ids)
        step = Step("POST /notes/delete", forget=(ForgetRule(ids=(node_id,)),))
        self.builder.save_store().send_request(step, lambda builder: builder.forget_node(node_id, by="delete"))
        self.restart(is_killed=False)

    def _start_boot(self):
        self.builder.start_boot()
        for node_id in self._list_ids(COUNTER_LABEL):
            self.builder.forget_node(node_id, by="count_boot")
        self.builder.create_node(self._make_id("counter"), by="count_boot", label=COUNTER_LABEL).record_dump()

    def _send_for_note(self, index, action):
        node_ids = [node_id for node_id in self._list_ids("note") if node_id not in VICTIM_IDS]
        if node_ids:
            node_id = node_ids[index % len(node_ids)]
            step = Step("POST /notes/change", forget=(ForgetRule(ids=(node_id,)),))
            self.builder.send_request(step, lambda builder: action(builder, node_id))

    def _list_ids(self, label):
        return [node["id"] for node in self.builder.memory["nodes"] if node["label"] == label]

    def _make_id(self, prefix):
        return f"{prefix}-{next(self._numbers)}"


LOSSES = [name for name in vars(SimulatedSoul) if name.startswith("lose_")]
INSERTIONS = st.tuples(st.integers(0, 12), st.sampled_from(LOSSES))


class CheckerMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.operations = []
        self.purpose = None

    @initialize(purpose=st.sampled_from(["losses_only", "kill", "generations"]), first=INSERTIONS, second=INSERTIONS)
    def choose_trial(self, purpose, first, second):
        self.purpose = purpose
        self.insertions = [first, second]

    @rule(name=st.sampled_from(["create_note", "fail_to_create_note"]))
    def send_write(self, name):
        self.operations.append((name,))

    @rule(name=st.sampled_from(["edit_note", "delete_note"]), index=st.integers(0, 5))
    def send_change(self, name, index):
        self.operations.append((name, index))

    @rule(saves=st.booleans())
    def run_heartbeat(self, saves):
        self.operations.append(("run_heartbeat", saves))

    @rule(is_killed=st.booleans())
    def restart_soul(self, is_killed):
        self.operations.append(("restart", is_killed))

    def teardown(self):
        if self.purpose is None:
            return
        assert self._check_history([]) == PASS_OUTCOME
        assert self._check_history(self.insertions[:1])[0] == "block"
        assert self._check_history(self.insertions)[0] == "block"
        assert self._check_history(self.insertions[:1], UNRELATED_ACCEPTS)[0] == "block"

    def _check_history(self, insertions, accepts=""):
        operations = list(self.operations)
        for index, loss_name in insertions:
            operations.insert(index, (loss_name,))
        soul = SimulatedSoul(self.purpose)
        for name, *arguments in [*operations, ("restart", False)]:
            getattr(soul, name)(*arguments)
        return get_outcome(check_histories(soul.builder.stop_boot(), contract_lines=CONTRACT + accepts))


TestCheckerStateMachine = CheckerMachine.TestCase
TestCheckerStateMachine.settings = settings(
    derandomize=True,
    max_examples=60,
    stateful_step_count=20,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
