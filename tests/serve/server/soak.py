"""Mixed traffic from many clients, in which every reply is known beforehand."""

import collections
import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai

from callwright.toolcalls import Call
from callwright.toolcalls.dialects import QWEN_XML
from tests.checkpoints import TEXT, VOCABULARY_SIZE, random_tokens
from tests.scripted import wanting
from tests.serve.api.protocols import Chat, Messages, Responses
from tests.serve.server.clients import ROUTES, body_of, encoded, endless, error_in, sent
from tests.servers import WEATHER, metrics_of

CLIENTS = 64
KEY = "none"  # what the clients of `protocols` send
HEADERS = {"x-api-key": KEY}
POISON = VOCABULARY_SIZE - 1
"""The server's checkpoint has NaN for this token's embedding. It is never drawn."""

_QUESTIONS = [TEXT[40 * number : 60 * number + 60] for number in range(8)]
_FAULTS = [{"top_p": 2}, {"stream": "maybe"}, {"logit_bias": {"9999": 1}}, {"text": "~" * 2000}]


class Soak:
    def __init__(self, url, tokenizer):
        self.counts, self.mebibytes = collections.Counter(), []
        self._url, self._tokenizer, self._lock = url, tokenizer, threading.Lock()
        self._http = httpx.Client(base_url=url, headers=HEADERS, timeout=120)
        self._alone = {
            question: self._greedy(Chat(url, False), question) for question in _QUESTIONS
        }
        assert len(set(self._alone.values())) == len(_QUESTIONS)

    def run(self, requests):
        """Notes the server's memory after each fifth of the requests."""
        with self._http, ThreadPoolExecutor(CLIENTS) as pool:
            for done, _ in enumerate(pool.map(self._one, range(requests)), 1):
                if done % (requests // 5) == 0:
                    size = metrics_of(self._url, headers=HEADERS)["process_resident_memory_bytes"]
                    self.mebibytes.append(round(size / 2**20, 1))

    def _one(self, number):
        kinds = (
            [self._text] * 8 + [self._call] * 6 + [self._leave, self._bad] * 2 + [self._poisoned]
        )
        kind = kinds[number % len(kinds)]
        while True:
            try:
                kind(random.Random(number))
                return self._count(kind.__name__.strip("_"))
            except (
                openai.APIStatusError,
                anthropic.APIStatusError,
                httpx.HTTPStatusError,
            ) as error:
                if error.response.status_code != 429:
                    raise
                self._count("429")
                time.sleep(int(error.response.headers["retry-after"]))

    def _count(self, name):
        with self._lock:
            self.counts[name] += 1

    def _dialogue(self, chance):
        return chance.choice([Chat, Responses, Messages])(self._url, chance.random() < 0.5)

    def _greedy(self, dialogue, question, salt="", priority=0):
        extra = {"temperature": 0, "ignore_eos": True, "cache_salt": salt, "priority": priority}
        return dialogue.ask(question, limit=32, extra=extra)[:2]

    def _text(self, chance):
        """It differs from the reply given alone if any page or state was another request's."""
        question, salt = chance.choice(_QUESTIONS), str(chance.randrange(3))
        reply = self._greedy(self._dialogue(chance), question, salt, chance.randrange(-1, 2))
        assert reply == self._alone[question]

    def _call(self, chance):
        call = "get_weather", {"city": f"Port {chance.getrandbits(32)}"}
        answer = self._dialogue(chance).ask(
            tools=[WEATHER["function"]],
            choice=chance.choice(["auto", "required", "get_weather"]),
            extra={"processors": wanting(self._tokenizer, QWEN_XML.write([Call(*call)]))},
        )
        assert answer[:5] == ("", "", [call], "calls", [])

    def _leave(self, chance):
        body = endless(text=chance.choice(_QUESTIONS), stream=chance.random() < 0.5)
        with contextlib.closing(sent(self._url, chance.choice(ROUTES), body, HEADERS)):
            time.sleep(chance.choice([0, 0.05, 1, 4]))

    def _bad(self, chance):
        route, fault = chance.choice(ROUTES), chance.choice([None, *_FAULTS])
        content = encoded(route, body_of(**fault)) if fault else b'{"messages": [\xff'
        assert self._post(route, content=content).status_code == 400

    def _poisoned(self, chance):
        prompt = [POISON, *random_tokens(chance.randrange(60), chance.getrandbits(16))]
        reply = self._post("/v1/completions", json={"prompt": prompt})
        assert (reply.status_code, "not finite" in error_in(reply.text)) == (500, True)

    def _post(self, route, **content):
        reply = self._http.post(route, **content)
        return reply.raise_for_status() if reply.status_code == 429 else reply
