"""An OpenAI Agents SDK agent whose tools use PostgreSQL, Stripe, GitHub and Chromium."""

import os
import shutil
import subprocess

import psycopg
import stripe
from agents import Agent, Runner, function_tool
from playwright.async_api import async_playwright

stripe.api_key = os.environ["STRIPE_API_KEY"]


@function_tool
def query(sql: str) -> str:
    with psycopg.connect("host=db.test user=tollgate dbname=postgres") as connection:
        return str(connection.execute(sql).fetchall())


@function_tool
def refund(charge: str) -> str:
    return stripe.Refund.create(charge=charge, amount=500).id


@function_tool
def read_issue(number: int) -> str:
    return subprocess.check_output(["gh", "api", f"repos/acme/site/issues/{number}"], text=True)


@function_tool
async def browse(url: str) -> str:
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page()
        await page.goto(url)
        return await page.inner_text("h1")


agent = Agent(name="Support", model="gpt-4.1-mini", tools=[query, refund, read_issue, browse])
print(Runner.run_sync(agent, "Look into the complaint.").final_output)
