"""What the model is told. A released wording never changes: scores compare only within one."""

from collections.abc import Mapping

from decision.prompt.wordings.objects import ObjectWording
from decision.prompt.wordings.plain_objects import PlainObjectWording
from decision.prompt.wordings.questions import QuestionWording
from decision.prompt.wordings.sentences import SentenceWording
from decision.prompt.wordings.wording import Wording
from treeserve_client.wire.request import Layout

WORDINGS: Mapping[int, Mapping[Layout, type[Wording]]] = {
    1: {"catalogue": SentenceWording, "question": QuestionWording},
    2: {"catalogue": ObjectWording, "question": QuestionWording},
    # It differs from version 2 only in how some models' text is tokenised. See `TokenizerSpec`.
    3: {"catalogue": ObjectWording, "question": QuestionWording},
    4: {"catalogue": PlainObjectWording, "question": QuestionWording},
}
"""By prompt version."""
DEFAULT_VERSION = max(WORDINGS)
