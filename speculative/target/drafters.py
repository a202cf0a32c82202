import random
import time

from speculative.protocol import DrafterAddress, SequenceState
from speculative.target.acceptance import Acceptance
from speculative.target.link import DrafterLink
from speculative.target.sequence import DraftedSequence

_PRIOR = 0.7
# Serve names a replica again if it does come back.
_GONE_S = 30.0


class Drafters:
    """The replicas of one draft model. A sequence stays with one for as long as that answers."""

    def __init__(self, is_on_cpu: bool = False) -> None:
        self._is_on_cpu = is_on_cpu
        self._links: dict[DrafterAddress, DrafterLink] = {}
        self.acceptance = Acceptance(_PRIOR)
        self.is_in_use = True
        """Whether the pacer last chose them."""

    @property
    def links(self) -> list[DrafterLink]:
        return list(self._links.values())

    @property
    def is_available(self) -> bool:
        return any(link.is_up and not link.is_late for link in self._links.values())

    @property
    def stop_when_unsure(self) -> bool:
        return all(link.shares_cores for link in self._links.values())

    def add(self, address: DrafterAddress) -> DrafterLink:
        if address not in self._links:
            self._links[address] = DrafterLink(address, self._is_on_cpu)
        return self._links[address]

    def poll(self) -> None:
        for address, link in list(self._links.items()):
            link.poll()
            if time.monotonic() > link.last_up_at + _GONE_S:
                self._links.pop(address).close()

    def find_link(self, sequence: DraftedSequence) -> DrafterLink | None:
        return next((link for link in self._links.values() if sequence.id in link.sequences), None)

    def open(self, sequence: DraftedSequence) -> None:
        """On the drafter that has the fewest, unless it is open already."""
        if sequence.state is not SequenceState.UNKNOWN:
            return
        if links := [link for link in self._links.values() if link.is_up and not link.is_late]:
            min(links, key=lambda link: (len(link.sequences), random.random())).open(sequence)

    def release(self, sequence: DraftedSequence) -> None:
        if link := self.find_link(sequence):
            link.release(sequence)
