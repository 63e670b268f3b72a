"""A server for the load benchmark: two tenants, and the policies that Veilmul's is compared to."""

import json
import sys

from veilmul_server.embedded import serve
from veilmul_server.scheduling.policy import FairPolicy, Task


class Unmerged(FairPolicy):
    """The fair policy without the merging of small calls."""

    def companions(self, leader: Task, waiting: list[Task]) -> list[Task]:
        return []


class FirstComeFirstServed(Unmerged):
    """A policy that takes tasks in the order of their arrival."""

    def pick(self, waiting: list[Task]) -> Task:
        return waiting[0]


POLICIES = {"fair": FairPolicy, "unmerged": Unmerged, "first-come": FirstComeFirstServed}

if __name__ == "__main__":
    settings = json.loads(sys.argv[1])
    policy = POLICIES[settings.pop("policy")]()
    serve(settings, settings.pop("other_tenants"), policy=policy)
