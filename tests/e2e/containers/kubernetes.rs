//! The packaged chart and the example manifests.

use std::fs;

use serde_json::{Value, json};

use super::files_in;
use crate::listener_tls::certify;
use crate::support::*;

/// Tollgate's own tests in it fail unless the rules keep their order and their types.
const CONFIG: &str = "
    admin.public_url = 'https://tollgate.example.com'
    rule = [
        { action = 'ask', host = 'api.test', method = 'DELETE' },
        { action = 'allow', host = 'api.test' },
    ]
    test = [
        { request = 'DELETE https://api.test/', expect = 'ask' },
        { request = 'GET https://api.test/', expect = 'allow' },
    ]
    limits = { budget_usd = 0.25, max_requests = 100 }
";

async fn helm(tollgate: &Tollgate, verb: &[&str], flags: &[&str]) -> Finished {
    let (chart, image) = (package("-chart.tgz"), "image.repository=registry.test/tollgate");
    let args = [verb, &[&chart, "--kube-version", "1.30.0", "--set", image], flags].concat();
    Process::spawn(tollgate.other_command(tool("packaging", "helm"), &args)).finish().await
}

async fn objects_in(tollgate: &Tollgate, yaml: &str) -> Vec<Value> {
    tollgate.put("work/objects.yaml", yaml);
    let script = "import json, yaml; print(json.dumps(list(yaml.safe_load_all(open('objects.yaml')))))";
    let mut python = Process::spawn(tollgate.other_command(tool("kubernetes", "python"), &["-c", script]));
    serde_json::from_value(python.finish().await.assert_success().json()).unwrap()
}

async fn render(tollgate: &Tollgate, flags: &[&str]) -> Vec<Value> {
    objects_in(tollgate, &helm(tollgate, &["template", "gate"], flags).await.assert_success().stdout).await
}

fn named<'a>(objects: &'a [Value], kind: &str, name: &str) -> &'a Value {
    objects.iter().find(|it| it["kind"] == kind && it["metadata"]["name"] == name).expect(kind)
}

async fn agent_job(tollgate: &Tollgate) -> (String, Value) {
    let text = fs::read_to_string(checkout().join("config/kubernetes/agent-job.yaml")).unwrap();
    let pod = objects_in(tollgate, &text).await[0]["spec"]["template"].take();
    (text, pod)
}

#[tokio::test]
#[ignore = "needs the chart, Helm and kubernetes-validate"]
async fn the_chart_and_the_examples_fit_the_schemas() {
    let tollgate = Tollgate::new("");
    helm(&tollgate, &["lint", "--strict"], &[]).await.assert_success();
    let more = "serviceAccountName=cloud,image.pullSecrets[0].name=pull,podAnnotations.team=search,\
                networkPolicy.proxyFrom[0].ipBlock.cidr=10.1.0.0/16";
    let rendered = helm(&tollgate, &["template", "gate"], &["--set", more]).await.assert_success();
    tollgate.put("work/chart.yaml", &rendered.stdout);

    let mut manifests = files_in(&checkout().join("config/kubernetes"), "yaml");
    manifests.retain(|path| !path.ends_with("kustomization.yaml"));
    let mut validate = tollgate.other_command(tool("kubernetes", "kubernetes-validate"), &["--strict"]);
    validate.arg("chart.yaml").args(manifests);
    let validated = Process::spawn(validate).finish().await.assert_success();
    assert_eq!(validated.stdout.matches(" passed for resource ").count(), 9, "{validated:#?}");
}

#[tokio::test]
#[ignore = "needs the chart, Helm and kubernetes-validate"]
async fn a_replica_has_a_memory_limit_and_time_to_drain() {
    let objects = render(&Tollgate::new(""), &[]).await;

    let pod = &named(&objects, "Deployment", "gate")["spec"]["template"]["spec"];
    let container = &pod["containers"][0];
    assert_eq!(container["image"], concat!("registry.test/tollgate:", env!("CARGO_PKG_VERSION")));
    assert_eq!(container["resources"]["limits"]["memory"], "1Gi");
    assert_eq!(container["readinessProbe"]["httpGet"]["path"], "/readyz");
    assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
    assert_eq!(
        [&pod["securityContext"]["runAsNonRoot"], &pod["automountServiceAccountToken"]],
        [true, false]
    );
    let pause = container["lifecycle"]["preStop"]["sleep"]["seconds"].as_u64().unwrap();
    assert!(pause >= 5 && pod["terminationGracePeriodSeconds"].as_u64().unwrap() > pause + 25);
}

#[tokio::test]
#[ignore = "needs the chart, Helm and kubernetes-validate"]
async fn the_policies_let_an_agent_reach_only_the_proxy() {
    let tollgate = Tollgate::new("");
    let objects = render(&tollgate, &["--set-json", "networkPolicy.adminFrom=[]"]).await;
    let pods = |pod: &Value| json!({ "matchLabels": pod["metadata"]["labels"] });
    let (agents, replicas) = (
        pods(&agent_job(&tollgate).await.1),
        pods(&named(&objects, "Deployment", "gate")["spec"]["template"]),
    );
    let ports = json!([{ "protocol": "TCP", "port": 8899 }]);

    let egress = json!([{ "to": [{ "podSelector": replicas }], "ports": ports }]);
    assert_eq!(
        named(&objects, "NetworkPolicy", "gate-agents")["spec"],
        json!({ "podSelector": agents, "policyTypes": ["Ingress", "Egress"], "egress": egress })
    );
    let gateway = &named(&objects, "NetworkPolicy", "gate-gateway")["spec"];
    assert_eq!(gateway["podSelector"], replicas);
    assert_eq!(gateway["ingress"], json!([{ "from": [{ "podSelector": agents }], "ports": ports }]));
    assert_eq!(named(&objects, "Service", "gate")["spec"]["selector"], replicas["matchLabels"]);
}

#[tokio::test]
#[ignore = "needs the chart, Helm and kubernetes-validate"]
async fn the_users_config_is_laid_over_the_charts() {
    let (tollgate, with_config) = (Tollgate::new(""), ["--set-file", "config=mine.toml"]);
    certify(&tollgate, "tollgate.example.com");
    tollgate.put("work/mine.toml", CONFIG);
    let objects =
        render(&tollgate, &[&with_config[..], &["--set", "service.clusterIP=10.0.0.7"]].concat()).await;

    let text = named(&objects, "ConfigMap", "gate")["data"]["config.toml"].as_str().unwrap();
    tollgate.write_config(text);
    assert_contains(tollgate.cli(&["check"]).await.assert_success().stdout, "2 tests");
    let config: Value = toml::from_str(text).unwrap();
    assert_eq!(config["proxy"]["public_url"], "http://10.0.0.7:8899");
    assert_eq!(named(&objects, "Service", "gate")["spec"]["clusterIP"], "10.0.0.7");
    let tls = json!({ "cert_file": "tls.crt", "key_file": "tls.key" });
    assert_eq!(
        config["admin"],
        json!({ "listen": "0.0.0.0:8900", "public_url": "https://tollgate.example.com", "tls": tls })
    );

    for (bad, complaint) in [("[rule", "not TOML"), ("proxy.tls.cert_file = 'tls.crt'", "proxy.public_url")] {
        tollgate.put("work/mine.toml", bad);
        helm(&tollgate, &["template", "gate"], &with_config).await.assert_failure(&[complaint]);
    }
}

#[tokio::test]
#[ignore = "needs kubernetes-validate, Python and bubblewrap"]
async fn the_agents_job_gets_its_run_by_the_commands_at_its_top() {
    let origin = Origin::ok().await;
    let mut gate = Gateway::to(&origin).await;
    let (admin, operator) = (gate.admin().await, Tollgate::new(""));
    let operator = operator.env("TOLLGATE_URL", &admin.url("")).env("TOLLGATE_TOKEN", &admin.token);
    let (text, pod) = agent_job(&operator).await;
    let after = |start| text.lines().find_map(|line| Some(line.split_once(start)?.1)).unwrap();
    let created = operator.cli(&after("# tollgate ").split(' ').collect::<Vec<_>>()).await.assert_success();

    let container = &pod["spec"]["containers"][0];
    let (secret, mount) =
        (after("--from-file="), container["volumeMounts"][0]["mountPath"].as_str().unwrap());
    let script = "import os, urllib.request as web; web.urlopen('https://api.test/'); print(os.environ['TOLLGATE_RUN'])";
    operator.put("work/agent.py", script);
    let mounts = ["--ro-bind", "/", "/", "--tmpfs", "/run", "--ro-bind", secret, mount];
    let mut pod = operator.other_command(tool("compose", "bwrap"), &mounts);
    pod.arg("--tmpfs").arg(operator.path("state"));
    pod.env_clear().env("PATH", tool("runtimes", "python").replace("/bin/python", "/bin:/usr/bin:/bin"));
    pod.args(container["command"].as_array().unwrap().iter().map(|word| word.as_str().unwrap()));

    assert_eq!(Process::spawn(pod).finish().await.assert_success().stdout, created.stdout);
    assert_eq!(origin.requests().len(), 1);
}
