"""How a recipe stands: what its output's journal says, together with what the supervisor knows."""

from dataclasses import dataclass, field

from flows.monitor.places import Place, find_entry
from lmcore.base.errors import explain, is_explainable
from lmcore.report.journal import Entry
from lmcore.report.overview import Overview


@dataclass
class Status:
    place: Place
    output: Overview
    is_readable: bool = True
    last: Entry | None = None  # the run that ended last
    trouble: Entry | None = None  # the run that needs a person
    under_way: list[Entry] = field(default_factory=list)
    problems: list[tuple[str, str]] = field(default_factory=list)  # each a title and a message

    @property
    def needs_a_person(self) -> bool:
        return bool(self.trouble or self.problems)


def status_of(place: Place) -> Status:
    status, served = Status(place, Overview(place.store)), place.served
    output = status.output
    if served and served.problem:
        status.problems.append(("The recipe is wrong", served.problem))
    try:
        status.last, status.under_way = output.last, list(output.running)
        status.trouble = output.trouble
        # Now, so that damage to one output is a notice, and not the end of a page that shows several.
        _ = output.version, output.model
    except Exception as error:
        if not is_explainable(error):
            raise
        status.is_readable = False
        status.problems.append(("The output cannot be read", explain(error)))
        return status
    if not served:
        return status
    failure = served.failure
    if failure and not any(entry.started > failure.started for entry in output.entries[:1]):
        status.last = status.trouble = failure
    if served.problem and status.trouble and not status.trouble.stages:  # which failed of just that
        status.trouble = None
    begun = {entry.id for entry in output.entries[:10]}
    for id in [id for id in map(str, served.under_way) if id not in begun][:2]:
        found = find_entry(id)  # an override may have sent it to another output
        status.under_way.append(found[1] if found else Entry(id=id, command="pipeline", state="waiting"))
    status.under_way = [entry for entry in status.under_way if not entry.ended]
    return status
