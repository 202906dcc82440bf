"""Many clients at once: shared batches, limits, and requests that fail or leave."""

import json
import threading

import openai
import pytest

import lmcli
from lmcli.server import endpoint
from lmcli.server.routes import openai as routes
from lmcli.tasks.generating.draft import Draft
from tests.server.conftest import PATIENCE, TEXTS, close_to, until


def send_each(server, texts):
    connections = [server.send("/records", {"records": [text]}) for text in texts]
    server.until_waiting(len(texts))
    return connections


def predictions(server, connections):
    return [server.answer(connection)[1]["predictions"][0] for connection in connections]


def test_what_arrives_while_the_model_is_busy_is_one_batch(toy, serving):
    server = serving(toy["classify"])
    with server.busy():
        connections = send_each(server, TEXTS * 5)
    assert predictions(server, connections) == close_to(lmcli.load(toy["classify"]).predict(TEXTS * 5))
    assert (server.metric("batch_inputs_count"), server.metric("batch_inputs_sum")) == (2, 21)
    assert server.metric('requests_total{route="/records",status="200"}') == 20


@pytest.mark.parametrize(
    ("path", "bodies", "batches"),
    [
        (
            "/v1/completions",
            [{"prompt": text, "seed": at, "max_tokens": 9 * at + 1} for at, text in enumerate(TEXTS)],
            1,
        ),
        ("/records", [{"records": [text], "options": {"max_new_tokens": 6}} for text in TEXTS], len(TEXTS)),
    ],
)
def test_a_sample_does_not_depend_on_other_requests(toy, serving, path, bodies, batches):
    def texts(answers):
        return [answer.get("choices") or answer["predictions"] for _, answer in answers]

    server = serving(toy["clm"], temperature=2)
    with server.busy():
        connections = [server.send(path, body) for body in bodies]
        server.until_waiting(len(bodies))
    together = texts(map(server.answer, connections))
    assert server.metric("batch_inputs_count") == 1 + batches
    assert together == texts(server.ask(path, body) for body in bodies)


def test_a_request_that_breaks_its_batch_fails_alone(toy, serving, monkeypatch):
    server = serving(toy["classify"])
    predict = server.service.model.predictor.predict

    def fragile(records, run):
        if any(record.text == "So bad" for record in records):
            raise RuntimeError("a private detail")
        return predict(records, run)

    monkeypatch.setattr(server.service.model.predictor, "predict", fragile)
    with server.busy():
        connections = send_each(server, [*TEXTS[:3], "So bad", TEXTS[3]])
    failure = {"error": "the server failed. Its log says why.", "error_type": "Backend"}
    assert server.answer(connections.pop(3)) == (500, failure)
    assert predictions(server, connections) == close_to(lmcli.load(toy["classify"]).predict(TEXTS))


def test_an_abandoned_request_leaves_the_queue_and_never_runs(toy, serving):
    server = serving(toy["classify"])
    with server.busy():
        connections = send_each(server, TEXTS)
        connections.pop(0).close()
        server.until_queued(len(TEXTS))
    assert predictions(server, connections) == close_to(lmcli.load(toy["classify"]).predict(TEXTS[1:]))
    assert server.metric("batch_inputs_sum") == len(TEXTS)


def test_an_abandoned_stream_stops_and_its_batch_goes_on(toy, serving, monkeypatch):
    server, body = serving(toy["clm"]), {"prompt": "So ba", "temperature": 0, "max_tokens": 5}
    wanted, update, drafts, has_left = server.ok("/v1/completions", body), Draft.update, {}, threading.Event()

    def update_when_left(draft, *step):
        drafts[draft.limit] = draft
        assert not draft.tokens or has_left.wait(PATIENCE)
        return update(draft, *step)

    monkeypatch.setattr(Draft, "update", update_when_left)
    with server.busy():
        leaving = server.send("/v1/completions", body | {"stream": True, "max_tokens": 20})
        staying = server.send("/v1/completions", body)
        server.until_waiting(2)
    with leaving.getresponse() as response:
        assert response.readline().startswith(b"data: ")  # long before the completion ends
    leaving.close()
    server.until_queued(1)
    has_left.set()
    assert server.answer(staying)[1]["choices"] == wanted["choices"]
    assert len(drafts[20].tokens) == 1


def test_a_request_joins_a_running_completion_and_ends_before_it(toy, serving):
    server, body = serving(toy["clm"], min_new_tokens=20), {"prompt": "So ba", "temperature": 0, "max_tokens": 3}
    wanted, sizes, may_go_on = server.ok("/v1/completions", body), [], threading.Event()

    def hold_the_second_pass(_, given):
        sizes.append(len(given[0].rows))
        assert len(sizes) < 2 or may_go_on.wait(PATIENCE)

    server.service.model.stored.network.register_forward_pre_hook(hold_the_second_pass)
    long = server.send("/v1/completions", body | {"max_tokens": 8})
    until(lambda: len(sizes) == 2)
    short = server.send("/v1/completions", body)
    server.until_waiting(1)
    may_go_on.set()
    assert server.answer(short)[1]["choices"] == wanted["choices"]
    assert server.answer(long)[1]["usage"]["completion_tokens"] == 8
    assert sizes == [1, 1, 2, 2, 2, 1, 1, 1]
    server.until_queued(0)


def test_a_failure_within_a_stream_reaches_the_client(toy, serving, monkeypatch):
    monkeypatch.setattr(routes, "generate", lambda *_: 1 / 0)
    api = openai.OpenAI(base_url=serving(toy["clm"]).url + "/v1", api_key="unused")
    with pytest.raises(openai.APIError, match="the server failed"):
        list(api.completions.create(model="any", prompt="So", stream=True))


def test_limits_refuse_without_waiting_for_the_model(toy, serving):
    server = serving(toy["classify"], max_body=200, max_inputs=3, max_queue=5)
    with server.busy():
        large = json.dumps({"inputs": "So " * 100}).encode()
        assert server.ask("/predict", large)[0] == 413
        assert server.ask("/predict", iter([large[:150], large[150:]]))[0] == 413  # with no declared length
        assert server.ask("/records", {"records": TEXTS})[0] == 413
        connections = send_each(server, TEXTS[:3])
        assert server.ask("/records", {"records": TEXTS[:2]})[1]["error_type"] == "Overloaded"
        server.until_queued(4)
        connections.append(server.send("/records", {"records": TEXTS[3:]}))
        server.until_queued(5)
        with pytest.raises(openai.RateLimitError) as caught:
            openai.OpenAI(base_url=server.url + "/v1", api_key="-", max_retries=0).embeddings.create(
                model="", input="So"
            )
        assert caught.value.response.headers["retry-after"] == "1"
        assert server.ok("/health") == {"status": "ok"}
    assert predictions(server, connections) == close_to(lmcli.load(toy["classify"]).predict(TEXTS))
    server.until_queued(0)


def test_a_body_that_stalls_or_breaks_off_gives_up_its_place(toy, serving, monkeypatch):
    server = serving(toy["classify"])
    broken = server.send("/predict", b"{", **{"Content-Length": "9"})
    server.until_queued(1)
    broken.close()
    until(lambda: server.metric('requests_total{route="/predict",status="499"}') == 1)
    monkeypatch.setattr(endpoint, "_BODY_SECONDS", 0.01)
    assert server.ask("/predict", b"{", **{"Content-Length": "9"})[0] == 408
    server.until_queued(0)


def test_a_batch_whose_clients_have_all_gone_stops(toy, serving):
    server, passes, gate = serving(toy["clm"]), [], threading.Event()
    server.service.model.stored.network.register_forward_hook(lambda *_: passes.append(gate.wait(PATIENCE)))
    connection = server.send("/records", {"records": ["So ba"], "options": {"max_new_tokens": 20, "temperature": 0}})
    until(lambda: server.metric("batch_inputs_count") == 1)
    connection.close()
    server.until_queued(0)
    gate.set()
    server.ok("/embed", {"inputs": "So"})
    assert len(passes) <= 2  # the one that was under way, and the embedding's
