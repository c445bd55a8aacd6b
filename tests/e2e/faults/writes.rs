//! One write fails while the rest of the store works.

use super::{Provider, Scene};
use crate::support::*;

/// A gateway on which one call has been answered, and cannot be settled.
async fn with_a_failing_settlement(postgres: Option<&Postgres>) -> Scene {
    let provider = Provider::start().await;
    let tollgate = provider.behind_tollgate("");
    let tollgate = match postgres {
        Some(postgres) => tollgate.on_postgres(&postgres.url()),
        None => tollgate,
    };
    let mut scene = Scene::start(tollgate, provider).await;
    let gate = &mut scene.gate;
    let run = &gate.run;
    // `tamper` wants to see a row change.
    gate.tamper(&match gate.postgres {
        Some(_) => format!(
            "CREATE FUNCTION stuck() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'this row is stuck'; END $$;
             CREATE TRIGGER stuck BEFORE DELETE ON reservations FOR EACH ROW WHEN (OLD.run = '{run}')
             EXECUTE FUNCTION stuck()"
        ),
        None => format!(
            "CREATE TRIGGER stuck BEFORE DELETE ON reservations WHEN OLD.run = '{run}'
             BEGIN SELECT RAISE(ABORT, 'this row is stuck'); END; UPDATE runs SET spent = spent"
        ),
    });
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    assert_contains(gate.server.process.stderr.wait_for("will be tried again").await, "this row is stuck");
    scene
}

fn repair(gate: &Gateway) {
    gate.tamper(match gate.postgres {
        Some(_) => "DROP FUNCTION stuck CASCADE",
        None => "DROP TRIGGER stuck; UPDATE runs SET spent = spent",
    });
}

#[tokio::test]
async fn a_write_that_fails_for_a_while_is_logged_and_takes_effect_once() {
    let scene = with_a_failing_settlement(None).await;

    repair(&scene.gate);

    scene.assert_charged(1, 0).await;
}

#[tokio::test]
async fn a_write_that_keeps_failing_is_given_up_and_neither_its_record_nor_its_money_is_lost() {
    assert_given_up(with_a_failing_settlement(None).await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_write_that_keeps_failing_does_not_keep_postgres_down() {
    let postgres = Postgres::new().await;
    assert_given_up(with_a_failing_settlement(Some(&postgres)).await).await;
}

async fn assert_given_up(mut scene: Scene) {
    scene.gate.server.process.stderr.wait_for("is given up after 7 attempts").await;

    let records = scene.gate.audited_requests(1).await;
    scene.assert_the_other_run_works().await;
    assert_contains(records[0]["message"].to_string(), "its reservation stays set aside");
    assert!(scene.gate.show_run().await["reserved_usd"].as_f64().unwrap() >= CALL_USD);
    repair(&scene.gate);
    scene.gate.restart(Signal::TERM).await;
    scene.assert_charged(1, 1).await;
}
