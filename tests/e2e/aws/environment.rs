//! What an agent's AWS clients find in their environment.

use super::*;

const CONFIG: &str =
    "[default]\nregion = us-west-2\n\n[profile dev]\nregion = eu-west-1 # Ireland\ns3 =\n  region = other\n
    [profile dev-2]\nregion = ap-south-1\n";
const OPEN: [&str; 2] = ["--isolation", "off"];
const SHOW: &str = "echo ${AWS_PROFILE-none} ${AWS_DEFAULT_PROFILE-none} ${AWS_ROLE_ARN-none} $AWS_REGION $AWS_DEFAULT_REGION";

fn with_profiles(tollgate: Tollgate) -> Tollgate {
    std::fs::create_dir(tollgate.path("home/.aws")).unwrap();
    std::fs::write(tollgate.path("home/.aws/config"), CONFIG).unwrap();
    tollgate
}

#[tokio::test]
async fn the_profile_is_withheld_and_its_region_is_supplied() {
    let origin = Origin::ok().await;
    for (variables, expected) in [
        (&[("AWS_PROFILE", "dev"), ("AWS_ROLE_ARN", ROLE)][..], "eu-west-1 eu-west-1"),
        (&[("AWS_DEFAULT_PROFILE", "dev-2")], "ap-south-1 ap-south-1"),
        (&[], "us-west-2 us-west-2"),
        (&[("AWS_PROFILE", "dev"), ("AWS_REGION", "sa-east-1")], "sa-east-1 sa-east-1"),
        (&[("AWS_REGION", "sa-east-1"), ("AWS_DEFAULT_REGION", "us-east-2")], "sa-east-1 us-east-2"),
        (&[("AWS_PROFILE", "missing")], ""),
    ] {
        let tollgate =
            variables.iter().fold(with_aws("", &origin), |all, (name, value)| all.env(name, value));
        let tollgate = with_profiles(tollgate);
        let shown = tollgate.run(&OPEN, SHOW).finish().await.assert_success().stdout;
        assert_eq!(shown.trim(), format!("none none none {expected}").trim(), "{variables:?}");
    }
}

#[tokio::test]
async fn the_profile_stays_with_no_stand_in_or_if_it_is_passed() {
    let without = with_profiles(Tollgate::new("")).env("AWS_PROFILE", "dev");
    assert_eq!(without.run(&OPEN, SHOW).finish().await.stdout, "dev none none\n");

    let with = with_profiles(with_aws("", &Origin::ok().await)).env("AWS_PROFILE", "dev");
    let passed = with.run(&[&OPEN[..], &["--pass-env", "AWS_PROFILE"]].concat(), SHOW).finish().await;
    assert_eq!(passed.stdout, "dev none none eu-west-1 eu-west-1\n");
}

#[tokio::test]
async fn a_stdio_server_with_the_stand_in_loses_the_profile_that_its_client_names() {
    let config = format!(
        "tool_server = [{{ name = 'aws', protocol = 'mcp', credentials = 'aws' }}]
         credential = [{{ name = 'aws', host = '{S3}', secret.aws = {{}} }}]"
    );
    let tollgate = with_profiles(Tollgate::new(&config))
        .env("AWS_ACCESS_KEY_ID", KEY_ID)
        .env("AWS_SECRET_ACCESS_KEY", SECRET);
    let script = format!("AWS_PROFILE=dev {:?} mcp --name aws -- sh -c '{SHOW} >&2'", tollgate.binary);
    let shown = tollgate.run(&OPEN, &script).finish().await.assert_success().stderr;
    assert_contains(shown, "none none none us-west-2 us-west-2\n");
}

#[tokio::test]
#[ignore = "needs Python, boto3 and user namespaces"]
async fn boto3_needs_no_profile_even_if_a_dotenv_file_names_one() {
    let (origin, account) = fake::start().await;
    let tollgate = with_profiles(with_aws("", &origin))
        .env("AWS_PROFILE", "dev")
        .env("AWS_EC2_METADATA_DISABLED", "true");
    std::fs::write(tollgate.path("work/.env"), "export AWS_PROFILE=dev # mine\nexport NOTE=hello\n").unwrap();
    let upload = "import boto3, os; boto3.client(\"s3\").put_object(Bucket=\"files\", Key=\"a\", Body=os.environ[\"NOTE\"])";
    let script = format!(". ./.env; {:?} -c '{upload}'", tool("aws", "python"));

    let tollgate = tollgate.env("VIRTUAL_ENV", &tool("aws", "python").replace("/bin/python", ""));
    tollgate.run(&["--isolation", "required"], &script).finish().await.assert_success();

    assert_eq!(account.lock().objects["a"], b"hello");
}
