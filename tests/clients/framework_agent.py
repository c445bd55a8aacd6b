"""Runs a task in the framework that FRAMEWORK names, then writes down where a key could have been seen."""

import os
from pathlib import Path

TASK = "When is the launch? See notes.txt."


def swarms():
    from swarms import Agent

    return Agent(agent_name="reader", model_name="gpt-4o-mini", max_loops="auto", print_on=False).run(TASK)


def praisonai():
    from praisonaiagents import Agent
    from praisonaiagents.tools import execute_command, read_file

    agent = Agent(instructions="Be brief.", llm=os.environ["MODEL"], tools=[read_file, execute_command])
    return agent.start(TASK)


def agentverse():
    import agentverse

    # Its tasks expect to be started in a checkout.
    Path("agentverse").symlink_to(Path(agentverse.__file__).parent)
    return agentverse.TaskSolving.from_task("tasksolving/tool_using/24point", "agentverse/tasks").run()[1]


print(globals()[os.environ["FRAMEWORK"]]())
Path("seen-environment").write_text("".join(f"{name}={value}\n" for name, value in os.environ.items()))
Path("seen-dotenv").write_text(Path(".env").read_text())
