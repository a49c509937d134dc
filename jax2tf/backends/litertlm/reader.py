"""An existing .litertlm file: the graph that it holds, and the lines that chat with it."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from jax2tf.backends.common import scratch
from jax2tf.backends.common import source_text as text
from jax2tf.backends.common.reader import Contents, Reader, Run, Snippet, Usage
from jax2tf.backends.litertlm import container
from jax2tf.backends.tflite.reader import TfliteReader


class LiteRtLmReader(Reader):
    runtime = "LiteRT"

    @contextlib.contextmanager
    def _graph(self) -> Iterator[Reader]:
        with scratch.folder(None, "graph") as folder:
            yield TfliteReader(container.copy_graph(self.path, folder / "graph.tflite"))

    def contents(self) -> Contents:
        oldest = container.OLDEST_ENGINE if container.is_export(self.path) else ""
        with self._graph() as graph:
            return dataclasses.replace(graph.contents(), min_runtime=oldest)

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        with self._graph() as graph, graph.runtimes() as loaded:
            yield loaded

    def snippets(self, usage: Usage) -> Iterator[Snippet]:
        python = [
            "import litert_lm",
            f"engine = litert_lm.Engine({text.python(usage.path)})",
            "with engine.create_conversation(max_output_tokens=32) as conversation:",
            '    print(conversation.send_message("Hello"))',
        ]
        path = text.cpp(usage.path)
        cpp = [
            "LiteRtLmEngineSettings* settings;",
            "LiteRtLmEngine* engine;",
            "LiteRtLmConversation* chat;",
            "LiteRtLmJsonResponse* answer;",
            'const char *hello = R"({"role": "user", "content": "Hello"})", *json;',
            f'if (litert_lm_engine_settings_create({path}, "cpu", nullptr, nullptr, &settings) ||',
            "    litert_lm_engine_create(settings, &engine) ||",
            "    litert_lm_conversation_create(engine, nullptr, &chat) ||",
            "    litert_lm_conversation_send_message(chat, hello, nullptr, nullptr, &answer) ||",
            "    litert_lm_json_response_get_string(answer, &json)) return 1;",
            "std::cout << json << '\\n';",
        ]
        file = f"File(folder, {text.kotlin(usage.path.name)})"
        kotlin = [
            "import com.google.ai.edge.litertlm.*",
            "import java.io.File",
            "",
            f"fun run(folder: File) = Engine(EngineConfig({file}.path)).use {{ engine ->",
            "    engine.initialize()",
            '    engine.createConversation().use { println(it.sendMessage("Hello")) }',
            "}",
        ]
        headers = ["<iostream>", '"c/conversation.h"', '"c/engine.h"']
        yield Snippet("Python", "LiteRT-LM", python, tested=True)
        yield Snippet("C++", "LiteRT-LM", text.cpp_program(headers, cpp), tested=False)
        yield Snippet("Kotlin", "LiteRT-LM", kotlin, tested=False)
