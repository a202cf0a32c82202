import asyncio

from deployments.http.direct import Turnstile


async def test_a_bursts_first_request_is_through_its_stages_before_the_last_begins():
    events = []

    async def app(scope, _receive, _send):
        for stage in range(3):
            events.append((scope["number"], stage))
            await asyncio.sleep(0)

    turnstile = Turnstile(app)
    await asyncio.gather(*(turnstile({"number": n}, None, None) for n in range(8)))
    assert [number for number, stage in events if stage == 0] == list(range(8))
    assert events.index((0, 2)) < events.index((7, 0))
